"""The families of ops. Each has its public functions and its passes."""
