"""What the servers that a test starts, kills and starts again have in common."""

import subprocess
from abc import ABC, abstractmethod
from typing import Self


class Server(ABC):
    """As a context manager, it is started on entry and killed on exit."""

    process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @abstractmethod
    def start(self) -> None: ...

    def kill(self) -> None:
        """`kill -9`, if it runs."""
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None
