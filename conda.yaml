name: l96exp
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - --constraint constraints.txt
      - -e .[netcdf,formats,cluster]
