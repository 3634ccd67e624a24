"""`python -m tfdist_rnn.restore`."""

import sys

from tfdist_rnn.cli.restore import main

if __name__ == "__main__":
    sys.exit(main())
