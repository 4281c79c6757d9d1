"""`file_calls.py LOG FOLDER...` makes seeded, random file calls in each folder, and logs what each one gave."""

import glob
import io
import os
import random
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

NAMES = ["a", "b", "d", "d/a", "d/e", "d/e/a", "n", "n/a", "link", "link/a", "alias", "d/../a"]


def replace_atomically(path, _):
    with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(path) or ".", delete=False) as file:
        file.write("atomic")
    try:
        os.replace(file.name, path)
    except OSError:
        os.unlink(file.name)
        raise


def add_row(path, _):
    database = sqlite3.connect(os.path.join(os.path.dirname(path), "rows.db"))
    with database:
        database.execute("create table if not exists rows (x)")
        database.execute("insert into rows values (1)")
    return database.execute("select count(*) from rows").fetchone()


def tree(*_):
    return sorted((folder, sorted(folders), sorted(files)) for folder, folders, files in os.walk("."))


CALLS = {
    "read": lambda path, _: Path(path).read_bytes(),
    "write": lambda path, other: Path(path).write_text(other),
    "append": lambda path, other: open(path, "ab", 0).write(other.encode()),  # noqa: SIM115
    "update": lambda path, _: io.FileIO(path, "r+").write(b"U"),
    "create": lambda path, _: Path(path).touch(exist_ok=False),
    "truncate": lambda path, _: os.truncate(path, 1),
    "chmod": lambda path, _: os.chmod(path, 0o750),
    "unlink": lambda path, _: Path(path).unlink(),
    "mkdir": lambda path, _: os.mkdir(path),
    "rmdir": lambda path, _: os.rmdir(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "copy": lambda path, other: shutil.copy2(path, other),
    "rename": lambda path, other: None if ".." in path + other else os.replace(path, other),
    "symlink": lambda path, _: os.symlink("b", path),
    "kinds": lambda path, _: (os.path.isfile(path), os.path.isdir(path), os.path.islink(path)),
    "glob": lambda *_: sorted(glob.glob("*/*")),
    "atomic": replace_atomically,
    "sqlite": add_row,
    "tree": tree,
}

if __name__ == "__main__":
    with open(sys.argv[1], "w") as log:
        for seed, folder in enumerate([*map(os.path.abspath, sys.argv[2:])]):
            os.chdir(folder)
            draw = random.Random(seed)
            for name in [*draw.choices(list(CALLS), k=25), "tree"]:
                # `..` after a folder that is gone is the one thing that the guard is more lenient about.
                paths = draw.sample(NAMES if os.path.isdir("d") else NAMES[:-1], 2)
                try:
                    outcome = CALLS[name](*paths)
                except (OSError, sqlite3.OperationalError):
                    outcome = "failed"
                print(seed, name, *paths, outcome, file=log)
