"""Tells whether two checkpoints hold the same bytes, wherever they lie and whatever their dates are."""

import hashlib
import os
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

# Each read and each sum takes the GIL from the load, so they are large.
_CHUNK, _BUFFER, _THREADS = 2**26, 2**22, 8
# On these, every write sets a change time that no program can set back. FAT and most FUSE mounts have none, and tmpfs
# misses writes through a memory map.
_STAMPING = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay", "apfs", "nfs", "nfs4", "lustre")
# Two writes within one tick of the file system's clock get the same stamp.
_TICK_NS = 2 * 10**9


def stamp(file: str) -> str:
    """Differs after the file has been written to, as far as its file system shows that."""
    status = os.stat(file)
    return repr((os.path.realpath(file), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def has_reliable_stamp(file: str) -> bool:
    """Whether the next write to the file is sure to change its stamp."""
    return os.stat(file).st_ctime_ns < time.time_ns() - _TICK_NS and arm_stamp(file)


def arm_stamp(file: str) -> bool:
    """Make writes through a memory map change the stamp too. False if the file system cannot be trusted to show them.

    Such a write shows only if its page has gone to the disk since the write before, so this waits for the disk.
    """
    path = Path(file).resolve()
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    if next((mounts[folder] for folder in (path, *path.parents) if folder in mounts), None) in _STAMPING:
        with suppress(OSError), path.open("rb") as stream:
            os.fsync(stream)
            return True
    return False


def content_digest(file: str) -> str:
    """Of every byte. It guards against accidents, so a CRC of each chunk will do, which is faster than any hash."""
    size = os.path.getsize(file)
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        chunks = list(pool.map(partial(_crc_from, file), range(0, size, _CHUNK)))
    return hashlib.sha256(repr((size, chunks)).encode()).hexdigest()


def _crc_from(file: str, start: int) -> int:
    crc = 0
    with open(file, "rb") as stream:
        stream.seek(start)
        for _ in range(_CHUNK // _BUFFER):
            crc = zlib.crc32(stream.read(_BUFFER), crc)
    return crc
