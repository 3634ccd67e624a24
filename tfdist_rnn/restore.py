"""`python -m tfdist_rnn.restore`."""

from tfdist_rnn.cli.restore import main

if __name__ == "__main__":
    raise SystemExit(main())
