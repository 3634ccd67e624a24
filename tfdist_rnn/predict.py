"""`python -m tfdist_rnn.predict`."""

from tfdist_rnn.cli.predict import main

if __name__ == "__main__":
    raise SystemExit(main())
