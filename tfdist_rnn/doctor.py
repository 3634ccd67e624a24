"""`python -m tfdist_rnn.doctor`."""

from tfdist_rnn.cli.doctor import main

if __name__ == "__main__":
    raise SystemExit(main())
