"""The `laya-jax` command. Only this package configures the process."""
