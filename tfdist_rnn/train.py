"""`python -m tfdist_rnn.train`."""

from tfdist_rnn.cli.train import main

if __name__ == "__main__":
    raise SystemExit(main())
