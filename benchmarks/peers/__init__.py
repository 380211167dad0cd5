"""Other libraries' forecasters on the same data and with the same scoring. They need `requirements.txt`.

`python -m benchmarks.peers` compares on Lorenz 96, and `python -m benchmarks.peers.series` on other series.
"""
