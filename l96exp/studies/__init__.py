"""The window search: `WindowSearch`, its Optuna sampler and pruner, window selection, and the workers."""
