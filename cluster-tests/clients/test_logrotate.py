"""`append --follow` beside the real logrotate."""

import subprocess

import pytest
from conftest import RAFTLOG, wait_until

BANNER = "#Fields: number"


class Logger:
    """Begins each file with the same banner. It reopens its log only if that was renamed."""

    def __init__(self, folder, directives, mode):
        self.folder, self.mode, self.lines = folder, mode, []
        self.path = folder / "app.log"
        self.is_emptied = "copytruncate" in directives
        rules = "\n".join(["rotate 20", "su root root", *directives])
        (folder / "logrotate.conf").write_text(f"{self.path} {{\n{rules}\n}}\n")
        self.file = self.path.open(mode, buffering=1)
        self.write([BANNER])

    def write(self, lines):
        self.file.write("".join(line + "\n" for line in lines))
        self.lines += lines

    def add_lines(self):
        self.write([f"line {len(self.lines) + number}" for number in range(300)])

    def rotate(self):
        command = ["logrotate", "--force", "--state", self.folder / "state", self.folder / "logrotate.conf"]
        subprocess.run(command, check=True)
        if not self.is_emptied:
            self.file.close()
            self.file = self.path.open(self.mode, buffering=1)
        self.write([BANNER])


@pytest.mark.parametrize(
    ("directives", "mode"),
    [
        (["create"], "a"),
        (["nocreate", "compress"], "a"),
        (["create", "compress", "delaycompress", "extension .log"], "a"),
        (["copytruncate"], "a"),
        (["copytruncate"], "w"),
        (["copytruncate", "compress"], "w"),
    ],
    ids=str,
)
def test_each_line_is_shipped_once_while_the_shipper_runs_and_while_it_is_down(
    cluster, tmp_path, directives, mode
):
    (folder := tmp_path / "logs").mkdir()
    logger = Logger(folder, directives, mode)

    def ship_until_caught_up(work):
        command = [RAFTLOG, "append", "t", logger.path, "--follow", "--producer", "web"]
        shipper = subprocess.Popen(command, env=cluster.environment, stderr=subprocess.PIPE, text=True)
        cluster.programs.append(shipper)
        for step in (lambda: None, work):
            step()
            wait_until(lambda: len(cluster.run("read", "t").splitlines()) >= len(logger.lines))
        shipper.terminate()
        said = shipper.communicate()[1]
        assert sorted(cluster.run("read", "t").splitlines()) == sorted(logger.lines), said
        assert shipper.returncode == 0, said

    def burst():
        for _ in range(3):
            logger.add_lines()
            logger.rotate()

    # Each time, only a banner has been sent of the file that is then filled and rotated.
    ship_until_caught_up(lambda: None)
    burst()
    ship_until_caught_up(burst)
    burst()
    logger.add_lines()
    ship_until_caught_up(logger.add_lines)
