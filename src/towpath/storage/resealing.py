"""Rewriting all that is stored under the cipher's newest key; sql/repair/sealing.sql lists it."""

import re

import msgspec

from towpath.errors import ConfigurationError, DatabaseUnavailable
from towpath.model import sealed
from towpath.model.records import Resealed
from towpath.model.sealed import Cipher
from towpath.runtime.blocking import pause
from towpath.runtime.clock import monotonic
from towpath.storage.calls import manage
from towpath.storage.transport.handle import Handle

_TOKEN = re.compile(f'(?:{sealed.NOTICE}\\n)?{re.escape(sealed.MARK)}{sealed.TOKEN}"')
_CAUSE = re.compile(r"\(([\w.]+): .*?\)(?=, job \d+ \(| and \d+ more$|$)")


class _CannotOpen(Exception):
    pass


def _resealed(cipher: Cipher, kind: str, text: str) -> str:
    def opened(found: re.Match[str]) -> str:
        if (clear := sealed.unseal(cipher, found[1].encode())) is None:
            raise _CannotOpen
        return clear

    if kind == "cause":  # an error's first line
        return sealed.seal_error(cipher, text).partition("\n")[0]
    if kind == "causes":  # of the jobs that a join or an `after` has waited for
        return _CAUSE.sub(rf"(\1{sealed.NOTICE})", text)
    if kind == "error":
        return sealed.seal_error(cipher, _TOKEN.sub(opened, text))
    return sealed.seal(cipher, opened(found) if (found := _TOKEN.fullmatch(text)) else text)


async def reseal(handle: Handle) -> Resealed:
    if (cipher := handle.settings.cipher) is None:
        raise ConfigurationError("This queue has no cipher. On the command line, name it by --app.")
    source, after, done, unopened = 1, b"null", 0, 0
    moved_at = monotonic()
    while page := await handle.call(manage.read_to_reseal(source, after)):
        rewritten = []
        for row in page.rows:
            try:
                rewritten.append(
                    msgspec.structs.replace(row, text=_resealed(cipher, page.kind, row.text))
                )
            except _CannotOpen:
                continue
        if await handle.call(manage.write_resealed(source, rewritten)) == len(rewritten):
            done, unopened = done + len(rewritten), unopened + len(page.rows) - len(rewritten)
            source, after = source + (bytes(page.next) == b"null"), bytes(page.next)
            moved_at = monotonic()
        elif monotonic() > moved_at + handle.settings.timeout:
            raise DatabaseUnavailable(
                "An open transaction keeps rows locked, so not all is resealed. Keep the old key, "
                "and run it again."
            )
        else:  # some were changed or locked meanwhile, so the page is read again
            await pause(0.02)
    return Resealed(done, unopened)
