"""What ssh runs to ask for a password. It passes the question to `prompts.py`, and uses only the standard library."""

import os
import socket
import sys

if __name__ == "__main__":
    name, token = os.environ["P2PSYNC_ASKPASS"].split()
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect("\0" + name)
        fields = token, str(os.getppid()), os.environ.get("SSH_ASKPASS_PROMPT", ""), sys.argv[1]
        sock.sendall(os.fsencode("\0".join(fields)))
        sock.shutdown(socket.SHUT_WR)
        answer = sock.makefile("rb").read()
    sys.stdout.buffer.write(answer)
    sys.exit(0 if answer else 1)
