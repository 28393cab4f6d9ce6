"""`torchrun -m thdpack.train ...` is `thdpack train ...` on each rank."""

import sys

from thdpack.cli import main

main(["train", *sys.argv[1:]], prog_name="thdpack")
