"""Mail from a real head to a real SMTP server."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from packhorse.client.calls import Client
from packhorse.client.endpoints import LocalEndpoint
from packhorse.client.home import Home
from packhorse.head import backup, smtp
from packhorse.head.auth import tls
from packhorse.head.mail import GIVE_UP_SECONDS
from packhorse.model import api
from packhorse.model.errors import InvalidRequest
from packhorse.model.records import Notice
from packhorse.model.spec.settings import Settings
from packhorse.model.spec.specs import JobSpec, TaskSpec
from packhorse.system.files import write_private
from tests.support.cluster import RealCluster, wait_until
from tests.support.smtp import MailServer


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return tls.own_keys(tmp_path_factory.mktemp("keys"), ["127.0.0.1"])


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    cluster = RealCluster(tmp_path_factory.mktemp("mail"))
    yield cluster.up()
    cluster.close()


@pytest.fixture
def server(keys):
    with MailServer(keys.context()) as server:
        yield server


@pytest.fixture
def client(real, server):
    with closing(Client(LocalEndpoint(Home(str(real.home))))) as client:
        values = {"NotificationEnabled": "true", "SmtpServer": server.address, "FromAddress": "hpc@lab.test"}
        client.set_parameters({f"Email{name}": value for name, value in (values | {"UseSsl": "false"}).items()})
        yield client


def run(client, command="true", array=None, **spec):
    spec = JobSpec(**{"notify_on_completion": True, "email_address": "ann@lab.test"} | spec)
    receipt = client.create_job(api.NewJob(spec=spec, tasks=[TaskSpec(command)], array=array))
    assert client.wait(receipt.job_id, 60).state.ended
    return receipt


def await_history(client, job_id, words):
    return wait_until(lambda: [each.text for each in client.history(job_id) if words in each.text], words)[0]


def test_a_job_mails_its_start_and_its_end(real, client, server):
    job = real.submit("/jobname:Größe", "/emailaddress:ann@lab.test", "/notifyonstart", "/notifyoncompletion", "false")
    wait_until(lambda: len(server.mails) == 2)
    assert server.subjects == [f"Job {job} (Größe) has started", f"Job {job} (Größe) is Failed"]
    last = server.mails[1]
    assert (last["From"], last.recipients, last.secure) == ("hpc@lab.test", ["ann@lab.test"], False)
    assert f"Task {job}.1 failed." in last.get_content()


def test_mail_goes_to_the_owner_by_default(client, server):
    job = client.job(run(client, email_address="").job_id)
    (mail,) = wait_until(lambda: server.mails)
    assert mail.recipients == [f"{job.owner}@lab.test"]


def test_a_head_that_insists_on_tls_keeps_its_mail_from_a_server_that_it_does_not_trust(real, client, server):
    client.set_parameters({"EmailUseSsl": "true"})
    job = run(client).job_id
    wait_until(lambda: "CERTIFICATE_VERIFY_FAILED" in Path(Home(str(real.home)).log("head")).read_text())
    assert not server.attempts
    client.set_parameters({"EmailUseSsl": "false"})
    assert wait_until(lambda: server.subjects) == [f"Job {job} is Finished"]


@pytest.mark.parametrize("implicit", [False, True])
def test_tls_reaches_a_trusted_server_and_never_falls_back_to_plain_text(keys, tmp_path, monkeypatch, implicit):
    def send(server):
        monkeypatch.setattr(smtp, "TLS_FROM_THE_START_PORT", server.port * implicit)
        settings = Settings(mail_enabled=True, mail_server=server.address, mail_over_tls=True)
        smtp.send(settings, "head", Notice(1, 0, "ann@lab.test", "Subject", "Text"))

    with MailServer() as plain, pytest.raises(smtp.ServerTrouble):
        send(plain)
    with MailServer(keys.context(), implicit=implicit) as secure:
        with pytest.raises(smtp.ServerTrouble, match="CERTIFICATE_VERIFY_FAILED"):
            send(secure)
        (authority := tmp_path / "authority.crt").write_text(keys.authority)
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        send(secure)
    assert (plain.mails, [mail.secure for mail in secure.mails]) == ([], [True])


def test_the_head_logs_in_but_only_over_tls(keys, tmp_path, monkeypatch):
    def send(server):
        login = {"mail_user": "hpc", "mail_password_file": str(secret)}
        settings = Settings(mail_enabled=True, mail_server=server.address, **login)
        smtp.send(settings, "head", Notice(1, 0, "ann@lab.test", "Subject", "Text"))

    write_private(secret := tmp_path / "secret", b"open sesame \r\n")
    (authority := tmp_path / "authority.crt").write_text(keys.authority)
    monkeypatch.setenv("SSL_CERT_FILE", str(authority))
    with MailServer() as plain, pytest.raises(smtp.ServerTrouble, match="STARTTLS"):
        send(plain)
    with MailServer(keys.context()) as secure:
        send(secure)
        assert (plain.logins, secure.logins, len(secure.mails)) == ([], [("hpc", "open sesame ", True)], 1)
        secure.login_reply = "535 Wrong"
        with pytest.raises(smtp.ServerTrouble, match="535"):
            send(secure)
        secret.write_text("sésame")
        with pytest.raises(smtp.ServerTrouble, match=r"must be ASCII$"):
            send(secure)


def test_a_password_that_others_could_read_is_refused_and_none_is_shown(client, tmp_path):
    write_private(secret := tmp_path / "secret", b"sesame")
    client.set_parameters({"EmailPasswordFile": str(secret)})
    assert "sesame" not in str(client.parameters())
    secret.chmod(0o640)
    with pytest.raises(InvalidRequest, match="only its owner may read"):
        client.set_parameters({"EmailPasswordFile": str(secret)})
    client.set_parameters({"EmailPasswordFile": ""})


@pytest.mark.parametrize("name", ["x\r\nBcc: eve@lab.test\r\n.\r\n", "=?utf-8?q?x=0D=0ABcc:_eve@lab.test?="])
def test_a_name_cannot_add_a_header(client, server, name):
    run(client, name=name)
    (mail,) = wait_until(lambda: server.mails)
    assert (mail.recipients, mail["Bcc"]) == (["ann@lab.test"], None)
    assert mail["Subject"].endswith("is Finished")


@pytest.mark.parametrize("address", ["a@lab.test, b@lab.test", "a@lab.test\r\nBcc: b@lab.test", "|program"])
def test_what_is_not_one_address_gets_no_mail(client, server, address):
    receipt = run(client, email_address=address)
    assert "not one mail address" in receipt.notes[0]
    assert await_history(client, receipt.job_id, "No mail was sent") and not server.attempts


def test_an_array_mails_once_at_each_end(client, server):
    array = run(client, "false", api.Array(indices=list(range(20))), notify_on_start=True)
    wait_until(lambda: len(server.mails) >= 2)
    marker = run(client).job_id
    wait_until(lambda: len(server.mails) >= 3)
    array_id = client.job(array.job_id).element.array_id
    expected = [f"Array {array_id} has started", f"Array {array_id} has ended", f"Job {marker} is Finished"]
    assert server.subjects == expected
    assert "Jobs: 20 Failed" in server.mails[1].get_content()


def test_a_server_that_hangs_delays_no_job(client, server):
    server.talking.clear()
    jobs = [run(client).job_id for _ in range(3)]
    server.talking.set()
    wait_until(lambda: len(server.mails) == 3)
    assert server.subjects == [f"Job {job} is Finished" for job in jobs]


def test_a_mail_that_is_refused_for_good_is_given_up_at_once(client, server):
    server.recipient_reply = "550 No such user"
    assert "No such user" in await_history(client, run(client).job_id, "Gave up mailing ann@lab.test")
    assert server.attempts == 1


def test_a_deferred_mail_is_tried_again_across_a_restart_but_not_for_more_than_a_day(real, client, server):
    server.recipient_reply = "451 Later"
    fresh, stale = run(client).job_id, run(client).job_id
    wait_until(lambda: server.attempts >= 3)
    real.kill()
    with closing(sqlite3.connect(f"{Home(str(real.home)).state}/{backup.DATABASE}")) as database, database:
        database.execute("UPDATE notices SET time = time - ? WHERE job_id = ?", (GIVE_UP_SECONDS, stale))
    real.packhorse("up")
    assert "451" in await_history(client, stale, "Gave up")
    server.recipient_reply = "250 OK"
    await_history(client, fresh, "Mail sent to ann@lab.test")
    assert server.subjects == [f"Job {fresh} is Finished"]


def test_a_job_is_told_that_mail_is_switched_off(client, server):
    client.set_parameters({"EmailNotificationEnabled": "false"})
    assert "No mail will be sent" in run(client).notes[0]
    client.set_parameters({"EmailNotificationEnabled": "true"})
    later = run(client)
    assert (wait_until(lambda: server.subjects), later.notes) == ([f"Job {later.job_id} is Finished"], [])


@pytest.mark.parametrize("setting", [{"EmailSmtpServer": "host:0"}, {"EmailFromAddress": "a@lab.test\nBcc: b"}])
def test_a_setting_that_could_not_work_is_refused(client, setting):
    with pytest.raises(InvalidRequest, match=next(iter(setting))):
        client.set_parameters(setting)
