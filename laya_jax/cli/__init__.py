"""The `laya-jax` command. Only this package reads the environment or configures the process."""
