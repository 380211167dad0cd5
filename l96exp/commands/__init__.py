"""The command handlers. Each builds objects from validated parameters, runs them, and returns a `Result`."""
