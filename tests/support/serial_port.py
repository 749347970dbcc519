"""A pseudo-terminal that stands in for a USB serial device."""

import os
import tty


class VirtualSerialPort:
    """While plugged in, `path` is a symbolic link to the terminal and `device_fd` is the device's end of it."""

    def __init__(self, path):
        self.path = path

    def __enter__(self):
        self.plug_in()
        return self

    def __exit__(self, *_):
        self.unplug()

    def plug_in(self):
        self.device_fd, self._host_fd = os.openpty()
        tty.setraw(self._host_fd)
        self.path.symlink_to(os.ttyname(self._host_fd))

    def unplug(self):
        self.path.unlink()
        os.close(self.device_fd)
        os.close(self._host_fd)

    def write(self, data):
        os.write(self.device_fd, data)
