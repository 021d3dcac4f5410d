"""A cluster model filled by hand, and questions to put to it."""

import itertools

from upswell.placement.choosing import choose
from upswell.placement.cluster import Cluster
from upswell.placement.fit import Examination
from upswell.placement.needs import read_needs
from upswell.placement.pods import read_pod
from upswell.placement.records import identity

_uids = (f"uid-{number}" for number in itertools.count())


def stored(body, **metadata):
    """Give the object a UID, as the API server would."""
    body["metadata"].setdefault("uid", next(_uids))
    body["metadata"].update(metadata)
    return body


def model(**bodies_by_table):
    """For example model(nodes=[...], pods=[...]). Every table counts as listed."""
    cluster = Cluster()
    for table in cluster.tables:
        relist(table, [])
    for name, bodies in bodies_by_table.items():
        relist(getattr(cluster, name), map(stored, bodies))
    return cluster


def relist(table, bodies):
    """Deliver a whole list as a watch does: each object, then a deletion of each that it lacks."""
    vanished = {record.key: record.uid for record in table}
    for body in bodies:
        table.put(body)
        vanished.pop(identity(body)[0], None)
    for key, uid in vanished.items():
        table.remove(key, uid)
    table.listed = True


def delete(table, body):
    table.remove(*identity(body))


def examine(cluster, body):
    return Examination(cluster, read_pod(stored(body)), read_needs(body))


def verdict(cluster, body, node_name="n1"):
    return examine(cluster, body).judge(cluster.node_info(node_name))


def chosen(cluster, body, preferred=None):
    return choose(examine(cluster, body), preferred=preferred).node_name
