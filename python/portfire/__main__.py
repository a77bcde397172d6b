"""The `portfire` command."""

import signal
import sys

from portfire import _native


def main() -> int:
    # Python's own handler would act only once the command has ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(sys.argv, [sys.executable, "-P", "-m", "portfire"])


if __name__ == "__main__":
    sys.exit(main())
