import sys

if __name__ == "__main__":
    from ipubench.cli import main

    sys.exit(main())
