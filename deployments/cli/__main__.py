"""`python -m deployments.cli` is `tokenyard`, where the project is only on `PYTHONPATH`."""

from deployments.cli import main

if __name__ == "__main__":
    main()
