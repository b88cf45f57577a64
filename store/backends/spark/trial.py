"""Finding out, before hours of export, whether the proxy and the cluster can read each other's files."""

import duckdb

from store.backends.spark.cluster import Cluster, SparkCall
from store.backends.spark.location import Damaged, Location
from store.backends.spark.sites import Local, Remote
from store.engine.errors import EngineError


def try_out(url: str, location: Location) -> None:
    """Pass a file each way, blocking. Raises EngineError or OSError. The caller deletes what this writes."""
    cluster = Cluster(url, location)
    try:
        with duckdb.connect() as session:
            local = Local(session, location, location.new_directory)
            remote = Remote(SparkCall(cluster, is_patient=False), location, location.new_directory)
            ours = local.write("SELECT 1 AS n", {})
            theirs = remote.write("SELECT * FROM trial", {"trial": [ours]})
            local.rows("FROM trial", {"trial": [theirs]})
    except Damaged as error:
        raise EngineError(f"Spark and pgwide do not see the same files at {location.url}") from error
    finally:
        cluster.close()
