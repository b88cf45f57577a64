"""What users are told about a cache: when it is built, and in SHOW CACHES."""

from pathlib import Path

from advisor.advice import Advice
from catalog.definitions import Definition, Refresh
from pgwire.errors import PgError, notice, sentence
from proxy.commands.tables import Cell
from store.caches.cache import Cache, State
from store.caches.registry import Store
from store.materialize.parquet import differences
from store.postgres.snapshot import Snapshot
from store.schema.version import CacheVersion

_DETAILS = {
    State.BEHIND: "The change stream is down. It catches up once that is back.",
    State.STALE: "Its tables were written. REFRESH CACHE brings it back.",
    State.VALIDATING: "Something committed. It serves again once a check shows that its tables are unchanged.",
}
_MEANWHILE = "Once its tables are written, it serves only within pgwide.max_staleness"


def built_notice(definition: Definition, version: CacheVersion) -> PgError:
    """The notice that a cache is built, with its refresh policy and how to get the better one."""
    message = f'cache "{definition.name}" is built, with {version.defined_rows:,} rows'
    if obstacle := version.obstacle:
        detail = f"REFRESH ON DEMAND, as it cannot follow commits: {obstacle.detail} {_MEANWHILE}, until REFRESH CACHE."
        return notice(message, detail=detail, hint=f"For REFRESH ON COMMIT: {obstacle.hint}")
    if definition.refresh in (None, Refresh.ON_COMMIT):
        return notice(message, detail="REFRESH ON COMMIT: it follows every commit.")
    until = "its next refresh" if definition.every else "REFRESH CACHE"
    detail = f"REFRESH {definition.refresh.upper()}{_interval(definition)}. {_MEANWHILE}, until {until}."
    return notice(message, detail=detail, hint="With REFRESH ON COMMIT it would always be current.")


def file_notice(version: CacheVersion, file: Path) -> PgError:
    return notice(f"its Parquet file is {file}", detail=" ".join(differences(version.layout)) or None)


def describe(cache: Cache, snapshot: Snapshot, store: Store) -> tuple[Cell, ...]:
    definition, state, version, exports = cache.definition, cache.state(snapshot), cache.version, store.exports
    if state is State.VALIDATING:
        cache.ask_for_check()
    policy = cache.policy and cache.policy + _interval(definition)
    details = [_situation(cache, state), "The advisor looks after it." * definition.automatic]
    if version is None:
        return definition.name, state, None, cache.hits, None, None, None, None, policy, details[0]
    if trouble := store.backend.problem:
        details.append(f"For now only its small roll-ups can serve: {trouble}.")
    if cache.obstacle:
        details.append(_sentences(cache.obstacle))
    details += version.layout.notes
    schema = version.wide.schema
    if schema.grouping:
        details.append(f"It rolls up {version.rows:,} rows in {len(schema.grouping.sets)} grouping set(s).")
    if added := [f"{each.name} ({version.groups[each.table]:,} rows)" for each in version.wide.rollups if each.name]:
        details.append(f"Its roll-ups are {', '.join(added)}.")
    if problem := exports.problems.get(definition.name):
        details.append(_sentences(problem))
    elif definition.using:
        details += [f"Its Parquet file is {exports.file_of(definition.name)}.", *differences(version.layout)]
    return (
        definition.name,
        state,
        version.defined_rows,
        cache.hits,
        schema.roles[0].table.name,
        ", ".join(role.name for role in schema.roles),
        ", ".join(map(schema.describe, schema.cluster_by)),
        version.built_at.isoformat(" ", "seconds"),
        policy,
        " ".join(filter(None, details)) or None,
    )


def describe_advice(advice: Advice) -> tuple[Cell, ...]:
    return f"{advice.statement};", f"{advice.gain * 1000:,.0f} ms", f"{advice.size / (1 << 20):,.1f} MB", advice.reason


def _situation(cache: Cache, state: State) -> str | None:
    if cache.problem:
        return _sentences(cache.problem)
    if state is State.BUILDING:
        cause = f"It must be built again: {cache.loss}. " if cache.loss else ""
        return cause + (_sentences(cache.progress) if cache.progress else "The copying has not begun yet.")
    if state is State.STALE and cache.definition.every:
        return "Its tables were written. It is refreshed at its next interval."
    return _DETAILS.get(state)


def _interval(definition: Definition) -> str:
    return f" '{definition.every}'" if definition.every else ""


def _sentences(error: PgError) -> str:
    return " ".join(filter(None, [sentence(error.message), error.detail, error.hint]))
