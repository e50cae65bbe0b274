"""What can happen to a log between Caffe and us. Each takes and gives a list of lines."""

import json
import re
import textwrap

GLOG_HEADER = re.compile(r"[IWEF]\d{4} [\d:.]+ +\d+ \S+:\d+\] ")
PREFIXES = {
    "quote": "> ",
    "tight quote": ">",
    "indent": "    ",
    "docker": "2024-01-02T10:00:{second:02}.{line:06}789Z ",
    "compose": "bench_1  | ",
    "jenkins": "[10:00:{second:02}] ",
    "logging": "2024-01-02 10:00:{second:02},{second:03} - INFO - ",
    "root logger": "INFO:root:",
    "mpirun": "[1,0]<stderr>:",
    "srun": "0: ",
    "syslog": "Jan  2 10:00:{second:02} node7 bench[311]: ",
}


def prefixed(lines, name):
    return [
        PREFIXES[name].format(line=index, second=index // 7 % 60) + line
        for index, line in enumerate(lines)
    ]


def coloured(lines):
    return [f"\x1b[0;32m{line}\x1b[m" for line in lines]


def without_headers(lines):
    return [GLOG_HEADER.sub("", line) for line in lines]


def cut_at(lines, width):
    """As a terminal does, whose copied lines lose their last spaces."""
    lines = [line.expandtabs() for line in lines]
    return [line[i : i + width].rstrip() for line in lines for i in range(0, len(line) or 1, width)]


def word_wrapped(lines, width):
    """As mail does. It also breaks after a hyphen, and inside a word that fits no line."""
    return [part for line in lines for part in textwrap.wrap(line, width) or [""]]


def from_powershell(lines, width):
    noise = [
        "At line:1 char:1",
        "+ .\\caffe.exe time -model net.prototxt 2> time.log",
        "+ ~~~~~~~~~~~~~~~~~~~~~~~",
        f"    + CategoryInfo          : NotSpecified: ({lines[0][:14]}...{lines[0][-24:]}:String) "
        "[], RemoteException",
        "    + FullyQualifiedErrorId : NativeCommandError",
        " ",
    ]
    lines = [f".\\caffe.exe : {lines[0]}", *noise, *lines[1:]]
    return [part for line in lines for part in textwrap.wrap(line, width, drop_whitespace=False)]


def docker_records(lines):
    return [json.dumps({"log": f"{line}\n", "stream": "stderr"}) for line in lines]


def encoded(lines, encoding="utf-8", newline="\n"):
    return "".join(line + newline for line in lines).encode(encoding)
