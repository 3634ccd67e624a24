"""`python -m tfdist_rnn.launch`."""

from tfdist_rnn.cli.launch import main

if __name__ == "__main__":
    raise SystemExit(main())
