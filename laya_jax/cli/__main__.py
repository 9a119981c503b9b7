"""`python -m laya_jax.cli`."""

from laya_jax.cli.app import main

main()
