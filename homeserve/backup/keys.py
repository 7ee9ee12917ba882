"""Merge a backup's keys with this box's, so that none is lost and none that was revoked works again."""

from collections.abc import Collection, Iterator
from itertools import count

from homeserve.access import Key
from homeserve.access.keys import find_active, find_latest


def merged(saved: list[Key], present: list[Key], revoked_hashes: Collection[str]) -> list[Key]:
    """Return the keys after a restore. `revoked_hashes` are those that this box has ever revoked."""
    by_hash = {key.sha256: key for key in saved}
    for key in present:
        twin = by_hash.setdefault(key.sha256, key)
        revoked_at = key.revoked_at or twin.revoked_at
        by_hash[key.sha256] = twin.model_copy(update={"revoked_at": revoked_at})
    keys = sorted(by_hash.values(), key=lambda key: key.created_at)
    # Each side may have rotated a person's key in its own way. Only the newest stays.
    newest = {k.person_id: k for k in keys if k.revoked_at is None and k.sha256 not in revoked_hashes}
    keys = [key if key.revoked_at or key is newest.get(key.person_id) else key.revoked() for key in keys]
    keys = [_with_restored_rules(key, saved, present) for key in keys]
    for place, key in reversed(list(enumerate(keys))):
        # Two boxes can each have made a key of one name, as a container does at its first start.
        if key.revoked_at is None and find_active(keys, key.name) is not key:
            names = (f"{key.name[:28]}-{number}" for number in count(2))
            keys[place] = key.model_copy(update={"name": next(n for n in names if not find_latest(keys, n))})
    return keys


def _with_restored_rules(key: Key, saved: list[Key], present: list[Key]) -> Key:
    """Give a person each rule as the backup has it. One that only this box has stays."""
    values: dict[str, object] = {}
    for side in (present, saved):
        if last := find_latest(side, key.name):
            values |= last.rules.model_dump(exclude_defaults=True)
    return key.model_copy(update={"rules": key.rules.model_copy(update=values)})


def describe_changes(saved: list[Key], present: list[Key], after: list[Key]) -> Iterator[str]:
    """Say what a restore does to each key that it changes, and which of the backup's keys stay revoked."""
    before = {key.sha256: key for key in present if key.revoked_at is None}
    offered = {key.sha256 for key in saved if key.revoked_at is None}
    for key in after:
        old, rules = before.get(key.sha256), "; ".join(key.rules.in_words())
        if key.revoked_at is not None:
            if old:
                yield f"Revoke this box's key of {key.name}, which has been revoked or replaced before."
            elif key.sha256 in offered:
                yield f"Leave the backup's key of {key.name} revoked: this box has revoked or replaced it."
        elif not old:
            yield f"Bring back the key of {key.name}" + (f" ({rules})." if rules else ".")
        else:
            if old.name != key.name:
                yield f"Rename this box's key {old.name} to {key.name}. It goes on working."
            if old.rules != key.rules:
                yield f"Set the rules for {key.name}: {rules}."
