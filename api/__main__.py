from thdpack.cli import main

main()
