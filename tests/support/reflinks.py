"""Writes files whose copies of one array share their blocks on disk. It needs Linux, and XFS or Btrfs."""

import io
import struct
import sys
import tempfile

import numpy as np

BLOCK = 4096
_FICLONERANGE = 0x4020940D


class ReflinkedFile(io.FileIO):
    """A new file. Where it is given a slice of `pool`, it takes the whole blocks from a hidden copy of the pool."""

    def __init__(self, path, pool):
        super().__init__(path, "w")
        self._folder, self._pool, self._copies = path.parent, pool, {}

    def write(self, data):
        data = np.frombuffer(data, np.uint8)
        head = -self.tell() % BLOCK
        middle = (len(data) - head) // BLOCK * BLOCK
        if middle > 0 and np.may_share_memory(data, self._pool):
            self._write_all(data[:head])
            self._link(data.ctypes.data - self._pool.ctypes.data + head, middle)
            self._write_all(data[head + middle :])
        else:
            self._write_all(data)
        return len(data)

    def close(self):
        for copy in self._copies.values():
            copy.close()
        super().close()

    def _write_all(self, data):
        while len(data):
            data = data[super().write(data) :]

    def _link(self, start, length):
        import fcntl

        skipped = start % BLOCK  # both sides of a link must start on a block
        if skipped not in self._copies:
            self._copies[skipped] = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._pool.view(np.uint8)[skipped:].tofile(self._copies[skipped])
        request = struct.pack("qQQQ", self._copies[skipped].fileno(), start - skipped, length, self.tell())
        try:
            fcntl.ioctl(self, _FICLONERANGE, request)
        except OSError as error:
            sys.exit(f"can't make reflinks in {self._folder} ({error.strerror}): it must be on XFS or Btrfs")
        self.seek(length, io.SEEK_CUR)
