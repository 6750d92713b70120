"""Folders to copy, and a view of them that shares no code with the mirror."""

import os
import stat

NAMES = [
    b"a",
    b"A",
    b".hidden",
    b"sp ace",
    b"-rf",
    b"line\nbreak",
    b"\xff\xfe",
    b"back\\slash",
    b"\xc3\xa9",
    b"e\xcc\x81",
]
NAMES += [b"x" * 255, b"model.safetensors", b"latest", b"config.json", b"...", b"*", b"w.pt"]
SIZES = [0, 1, 63, 64, 1000, 40_000, 65_535, 65_536, 300_000, (1 << 20) + 1]


def view(top, path=""):
    """Each entry's mode, time, and bytes or target."""
    found = os.lstat(full := os.path.join(top, path).rstrip("/"))
    if stat.S_ISLNK(found.st_mode):
        return {path: (found.st_mode, found.st_mtime_ns, os.readlink(full))}
    if stat.S_ISREG(found.st_mode):
        with open(full, "rb") as file:
            return {path: (found.st_mode, found.st_mtime_ns, file.read())}
    entries = {path: (found.st_mode, found.st_mtime_ns, None)}
    for name in os.listdir(full):
        entries |= view(top, os.path.join(path, name))
    return entries


def contents(top):
    return {path: held for path, (_, _, held) in view(top).items() if held is not None}


def make(top, entries):
    """Bytes make a file, text a link, and None a folder."""
    top.mkdir(parents=True, exist_ok=True)
    for path, held in entries.items():
        (top / path).parent.mkdir(parents=True, exist_ok=True)
        if held is None:
            (top / path).mkdir()
        elif isinstance(held, str):
            (top / path).symlink_to(held)
        else:
            (top / path).write_bytes(held)
    return top


def grow(top, rng, depth=0):
    """Add random entries to a folder, change some, and take some away."""
    top.mkdir(exist_ok=True)
    top.chmod(0o700)
    for name in rng.sample(NAMES, rng.randrange(7 - 2 * depth)):
        path, kind = top / os.fsdecode(name), rng.choice(["file", "file", "link", "folder", "nothing"])
        was_file = path.is_file() and not path.is_symlink()
        size = path.stat().st_size if was_file and rng.random() < 0.5 else rng.choice(SIZES)
        if not (kind == "folder" and path.is_dir() and not path.is_symlink()):
            wipe(path)
        if kind == "file":
            path.write_bytes(rng.randbytes(size))
            path.chmod(rng.choice([0o644, 0o600, 0o755, 0o444, 0o666]))
        elif kind == "link":
            path.symlink_to(rng.choice(["/nowhere/at all", "absent", "../" * 9 + "gone", os.fsdecode(b"\xff/x")]))
        elif kind == "folder":
            grow(path, rng, depth + 1)
        if kind != "nothing":
            os.utime(path, ns=(0, rng.choice([0, 1, rng.randrange(2 * 10**18)])), follow_symlinks=False)
    top.chmod(rng.choice([0o755, 0o700, 0o2775, 0o1777, 0o555]))
    return top


def wipe(path):
    if path.is_dir() and not path.is_symlink():
        path.chmod(0o700)
        for inner in path.iterdir():
            wipe(inner)
        path.rmdir()
    else:
        path.unlink(missing_ok=True)
