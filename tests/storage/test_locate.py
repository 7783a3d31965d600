import os
import subprocess
import sys
import traceback
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from psycopg.conninfo import conninfo_to_dict

from towpath.errors import ConfigurationError
from towpath.storage.locate.location import locate


@pytest.fixture(autouse=True)
def nothing_configured(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("PG") or name.endswith("DATABASE_URL"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TOWPATH_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)


def parameters(url=None):
    return conninfo_to_dict(locate(url).conninfo)


def test_each_source_wins_over_those_after_it(monkeypatch):
    def found(url=None):
        return parameters(url)["host"], locate(url).source

    monkeypatch.setenv("PGHOST", "f")
    assert found() == ("f", "PGHOST")
    Path(".env").write_text("DATABASE_URL=postgres://e")
    assert found() == ("e", "DATABASE_URL in .env")
    monkeypatch.setenv("DATABASE_URL", "postgres://d")
    assert found() == ("d", "DATABASE_URL")
    Path(".env").write_text("TOWPATH_DATABASE_URL=postgres://c\nDATABASE_URL=postgres://e")
    assert found() == ("c", "TOWPATH_DATABASE_URL in .env")
    monkeypatch.setenv("TOWPATH_DATABASE_URL", "postgres://b")
    assert found() == ("b", "TOWPATH_DATABASE_URL")
    assert found("postgres://a") == ("a", "the database_url argument")


@pytest.mark.parametrize("name", ["TOWPATH_DATABASE_URL", "DATABASE_URL", "PGHOST", "PGPORT"])
@pytest.mark.parametrize("value", ["", " ", "not a url"])
def test_an_empty_or_wrong_variable_is_an_error_not_a_fallback(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigurationError, match=f"^{name} "):
        locate(None)


def test_a_service_is_not_overridden_by_other_libpq_variables(monkeypatch):
    monkeypatch.setenv("PGSERVICE", "main")
    monkeypatch.setenv("PGHOST", "other")
    assert parameters() == {"service": "main"}
    assert locate(None).description == "service=main"


FULL = "user=u password=p host=h port=1 dbname=d"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        (FULL, FULL),
        ("postgres://u:p@h:1/d", FULL),
        (' "POSTGRESQL://u:p@h:1/d"\n', FULL),
        ("postgresql+psycopg2://u:p@h:1/d", FULL),
        ("postgresql+asyncpg://u:p@h:1/d?ssl=require", f"{FULL} sslmode=require"),
        (
            "postgresql+pg8000://u:p@/d?unix_sock=/cloudsql/shop:eu-west1:main/.s.PGSQL.5432",
            "user=u password=p dbname=d host=/cloudsql/shop:eu-west1:main port=5432",
        ),
        ("postgres://u:p@h:1/d?sslcert=c&sslkey=k", f"{FULL} sslcert=c sslkey=k"),
        (
            "postgres://u:p@h:1/d?sslcert=ca.pem&sslaccept=strict",
            f"{FULL} sslrootcert=ca.pem sslmode=verify-full",
        ),
        ("postgres://u:p@h:1/d?sslcert=ca.pem&sslaccept=accept_invalid_certs", FULL),
        ("postgres://u:p@h:1/d?ssl=true", f"{FULL} sslmode=require"),
        ("postgres://u:p@h:1/d?ssl=false&sslmode=verify-ca", f"{FULL} sslmode=verify-ca"),
        ("postgresql://u:p@h:1/d?schema=public&pgbouncer=true&connection_limit=1", FULL),
        ("postgresql://h?sslmode=require&sslaccept=strict", "host=h sslmode=verify-full"),
        (
            "jdbc:postgresql://h:1/d?user=u&password=p&ssl=true&currentSchema=app",
            f"{FULL} sslmode=verify-full",
        ),
        (
            "jdbc:postgresql://a,b/?targetServerType=master&ApplicationName=my+app",
            "host=a,b target_session_attrs=primary application_name='my app'",
        ),
        ("postgres://a:1,[::1]:2,c/d", "host=a,::1,c port=1,2, dbname=d"),
        ("postgresql+psycopg:///d?host=a:1&host=b:2", "host=a,b port=1,2 dbname=d"),
        ("postgres://%2Frun%2Fpg/d", "host=/run/pg dbname=d"),
        ("postgres://%2Frun%2Fpg:6432/d", "host=/run/pg port=6432 dbname=d"),
        ("postgres:///d?host=/cloudsql/a:b:c", "host=/cloudsql/a:b:c dbname=d"),
        ("postgres://h?user=me@server&password=a+b", "host=h user=me@server password=a+b"),
        ("postgres://me@server:p@s:s#w%rd[@h", "host=h user=me@server password=p@s:s#w%rd["),
        ("postgres://h?options=-c%20a%3Db", "host=h options='-c a=b'"),
    ],
)
def test_urls_work_as_people_have_them(url, expected):
    assert parameters(url) == conninfo_to_dict(expected)


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("mysql://u:hunter2@h/d", "mysql:// URL"),
        ("sqlite:///hunter2.db", "only on PostgreSQL"),
        ("u:hunter2@h/d", "not a PostgreSQL URL"),
        ("postgres://u:hunter2/d", "port"),
        ("postgres://u:hunter2@h:99999/d", "port"),
        ("postgres://u:hunter2@${HOST}/d", "host"),
        ("postgres://u:1/hunter2@h/d", "percent-encode"),
        ("postgres://u:1?hunter2=@h/d", "percent-encode"),
        ("postgres://u:hunter2%ff@h/d", "percent-encode"),
        ("postgres://u:hunter2%00@h/d", "NUL"),
        ("postgres://h/d?password=a&hunter2=b", "percent-encode"),
        ("postgres://h/d&password=hunter2", "where a name should be"),
        ("postgres://u:hunter2@h/d?sslmod=require", "'sslmod'"),
        ("postgres://u:hunter2@h/d?ssl=maybe", "SSL mode"),
        ("host=h password=a hunter2", "single quotes"),
        ("Host=h;Password=hunter2", "libpq's names"),
        ("host=h;password=hunter2", "host"),
        (b"postgres://u:hunter2@h/d", "not bytes"),
    ],
)
def test_a_wrong_url_is_refused_without_showing_the_password(url, reason):
    with pytest.raises(ConfigurationError, match=reason) as caught:
        locate(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.text("/?@:#&=,[]'\"\\ +1é", max_size=5), st.booleans())
def test_any_password_is_kept_whole_or_refused_and_never_shown(special, escape):
    password = f"hunter{special}secret"
    try:
        location = locate(f"postgres://u:{quote(password, '') if escape else password}@h/d")
    except ConfigurationError as error:
        shown = str(error)
        assert not escape
    else:
        assert conninfo_to_dict(location.conninfo)["password"] == password
        assert location.description == "host=h dbname=d user=u"
        shown = repr(location) + location.redact(f"{location.conninfo} {quote(password, '')}")
    assert "hunter" not in shown
    assert "secret" not in shown


def test_redacting_covers_pgpassword_and_leaves_the_rest_readable(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "hunter2")
    assert locate("password=a").redact("bad 'a' and hunter2") == "bad '***' and ***"


@pytest.mark.parametrize(
    "content",
    [
        b"\n# DATABASE_URL=no\n\nexport DATABASE_URL='postgres://h/d'  # ours\n",
        b'\xef\xbb\xbfDATABASE_URL = "postgres://h/d"\r\n',
        "DATABASE_URL=postgres://h/d\r\n".encode("utf-16"),
        "A=1\rDATABASE_URL=postgres://h/d\r".encode("utf-16-be"),
        b"DB_NAME=d\nnot a setting\nDATABASE_URL=postgres://h/${DB_NAME}",
        b"DATABASE_URL=postgres://old\nDATABASE_URL=postgres://h/d\nDATABASE_URL_2=x",
    ],
)
def test_dotenv_is_read_as_people_save_it_and_changes_no_variable(content, caplog):
    Path(".env").write_bytes(content)
    before = dict(os.environ)
    assert parameters() == {"host": "h", "dbname": "d"}
    assert dict(os.environ) == before
    assert not caplog.records


@pytest.mark.parametrize(
    "content",
    [
        b"DATABASE_URL=",
        b"DATABASE_URL",
        b"DATABASE_URL='postgres://h/d",
        b"DATABASE_URL: postgres://h/d",
        b"set DATABASE_URL=postgres://h/d",
        b'$env:DATABASE_URL="postgres://h/d"',
        b'"DATABASE_URL=postgres://h/d"',
        b'A="open\nDATABASE_URL="postgres://h/d"',
        b"DATABASE_URL=postgres://u:\xe9@h/d",
        b"A=1\n" + "DATABASE_URL=postgres://h/d\n".encode("utf-16-le"),
    ],
)
def test_a_broken_dotenv_is_an_error_not_a_fallback(content):
    Path(".env").write_bytes(content)
    with pytest.raises(ConfigurationError, match=r"\.env"):
        locate(None)


def test_a_folder_called_dotenv_is_passed_over(monkeypatch):
    Path(".env").mkdir()
    monkeypatch.setenv("PGHOST", "h")
    assert locate(None).source == "PGHOST"


def test_with_nothing_configured_the_embedded_server_runs_until_exit(tmp_path):
    script = """
import sys
from towpath.storage.locate.location import locate
import psycopg
assert locate(None) == locate(None)
with psycopg.connect(locate(None).conninfo) as connection:
    print(connection.execute("select 6 * 7").fetchone()[0])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "42\n", done.stderr
    [warning] = done.stderr.splitlines()
    assert str(tmp_path / "data") in warning
    assert (tmp_path / "data/postgres/data/PG_VERSION").exists()
    assert not (tmp_path / "data/postgres/data/postmaster.pid").exists()


def test_sslcert_is_the_clients_if_there_is_a_key_and_else_prismas_authority(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("prisma").mkdir()
    Path("ca.pem").touch()
    url = "postgres://h?sslcert=../ca.pem"
    assert parameters(url) == {"host": "h", "sslrootcert": "prisma/../ca.pem"}
    Path(".postgresql").mkdir()
    Path(".postgresql/postgresql.key").touch()
    assert parameters(url) == {"host": "h", "sslcert": "../ca.pem"}


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("sslidentity=client.p12&sslpassword=x", "as sslcert and sslkey"),
        ("sslaccept=stirct", "unknown sslaccept"),
        ("unix_sock=/cloudsql/shop:eu-west1:main", r"\.s\.PGSQL\.5432"),
    ],
)
def test_what_cannot_be_translated_is_refused_with_the_remedy(query, said):
    with pytest.raises(ConfigurationError, match=said):
        locate(f"postgres://h?{query}")
