"""A small SMTP server on loopback, which keeps what it is sent."""

import base64
import email
import email.policy
import socketserver
import threading
from contextlib import suppress


class MailServer(socketserver.ThreadingTCPServer):
    """With a TLS `context` it offers STARTTLS, or with `implicit` speaks TLS from the start."""

    daemon_threads = True

    def __init__(self, context=None, *, implicit=False):
        super().__init__(("127.0.0.1", 0), _Conversation)
        self.context, self.implicit, self.port = context, implicit, self.server_address[1]
        self.address = f"127.0.0.1:{self.port}"
        self.mails, self.attempts, self.recipient_reply = [], 0, "250 OK"
        self.logins, self.login_reply = [], "235 welcome"
        self.talking = threading.Event()
        """While it is clear, a client gets no greeting."""
        self.talking.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.talking.set()
        self.shutdown()
        self.server_close()

    @property
    def subjects(self):
        return [mail["Subject"] for mail in self.mails]


class _Conversation(socketserver.BaseRequestHandler):
    def handle(self):
        self.secure, self.lines = False, self.request.makefile("rb")
        with suppress(OSError, UnicodeDecodeError):  # A client may open with TLS where none is spoken.
            self.server.talking.wait()
            if self.server.implicit:
                self.start_tls()
            self.converse()
        self.lines.close()
        self.request.close()

    def converse(self):
        server, recipients = self.server, []
        self.say("220 ready")
        while line := self.lines.readline().decode().strip():
            verb = line.partition(" ")[0].upper()
            if verb == "EHLO":
                offer = "250-STARTTLS\r\n" if server.context and not self.secure else ""
                self.say(f"250-hello\r\n{offer}250 AUTH PLAIN")
            elif verb == "AUTH":
                server.logins.append((*base64.b64decode(line.split()[2]).decode().split("\0")[1:], self.secure))
                self.say(server.login_reply)
            elif verb == "STARTTLS":
                self.say("220 go ahead")
                self.start_tls()
            elif verb == "RCPT":
                recipients.append(line.partition(":")[2].strip("<>"))
                self.say(server.recipient_reply)
                server.attempts += 1
            elif verb == "DATA":
                self.say("354 go ahead")
                self.receive(recipients)
            else:
                self.say("221 bye" if verb == "QUIT" else "250 OK")

    def receive(self, recipients):
        data = b""
        while (line := self.lines.readline()) not in (b".\r\n", b""):
            data += line.removeprefix(b".")
        mail = email.message_from_bytes(data, policy=email.policy.default)
        mail.recipients, mail.secure = recipients, self.secure
        self.server.mails.append(mail)
        self.say("250 kept")

    def start_tls(self):
        self.lines.close()
        self.request = self.server.context.wrap_socket(self.request, server_side=True)
        self.secure, self.lines = True, self.request.makefile("rb")

    def say(self, text):
        self.request.sendall(f"{text}\r\n".encode())
