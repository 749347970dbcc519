"""Multi-hop routes to the nearest border router, the losses on them, and the witnesses of each relay."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from math import ceil

import numpy as np

from lipgate_link.watcher import Watcher
from lipgate_sim.model.environment import GRID_SPACING_M, Environment
from lipgate_sim.model.radio_channel import IndexArray, sample_losses

BORDER_ROUTER_SPACING_M = 8 * GRID_SPACING_M
NODES_PER_BORDER_ROUTER = 8  # that reach it in one hop
RELAY_ATTEMPTS = 3
REPAIR_INTERVAL_ROUNDS = 8
MIN_LINK_MARGIN_DB = 4.0
MIN_ROUTES_PER_RELAY = 2  # for a node to be listed in `relays`
DELIVERED_DEPTH = 1 << 20  # deeper than any route


class MeshRouter:
    """An origin transmits once, with the environment's loss. A relay makes up to RELAY_ATTEMPTS attempts."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._is_first_hop_lost = np.zeros(len(environment.names), bool)
        self._usable_neighbours = [
            environment.list_neighbours(node, MIN_LINK_MARGIN_DB) or environment.list_neighbours(node)
            for node in range(len(environment.names))
        ]
        self._witness_link_cache: dict[tuple[int, int], IndexArray] = {}
        column_count, row_count = (ceil(length / BORDER_ROUTER_SPACING_M) for length in environment.floor_size)
        cells = [
            ((x + 0.5) / column_count, (y + 0.5) / row_count) for x in range(column_count) for y in range(row_count)
        ]
        self._root_nodes = [
            node
            for position in np.array(cells) * environment.floor_size
            for node in environment.find_nearest_nodes(position, NODES_PER_BORDER_ROUTER)
        ]
        self._excluded_nodes: set[int] = set()
        self._initial_parents: dict[int, int] = {}
        self._build_routes()
        self._initial_parents = self.parents

    def repair_routes(self, distrusted_nodes: Collection[int] = ()) -> None:
        """Every REPAIR_INTERVAL_ROUNDS, reroute around the relays that are off, duty-cycled or distrusted."""
        if self._environment.round_index % REPAIR_INTERVAL_ROUNDS != 1:
            return
        behaviours = self._environment.behaviours
        off_nodes = (node for node, behaviour in enumerate(behaviours) if behaviour.is_off or behaviour.is_duty_cycled)
        excluded_nodes = {*distrusted_nodes, *off_nodes}
        if excluded_nodes != self._excluded_nodes:
            self._excluded_nodes = excluded_nodes
            self._build_routes()

    def _select_parents(self) -> dict[int, int]:
        """Prefer a node's initial parent, then the fewest hops, then the highest RSSI. A node without one is wired."""
        parents: dict[int, int] = {}
        reached = set(self._root_nodes)
        retained_parents = {
            node: parent for node, parent in self._initial_parents.items() if parent not in self._excluded_nodes
        }
        for fixed_parents in (retained_parents, {}):  # the second pass attaches the nodes that the first could not
            frontier = reached
            while relays := frontier.difference(self._excluded_nodes):
                fallback_parents = {
                    node: relay for relay in sorted(relays, reverse=True) for node in self._usable_neighbours[relay]
                }
                frontier = {
                    node
                    for node, relay in fallback_parents.items()
                    if node not in reached and fixed_parents.get(node, relay) in relays
                }
                for node in sorted(frontier):
                    candidates = [fixed_parents[node]] if node in fixed_parents else self._usable_neighbours[node]
                    parents[node] = next((other for other in candidates if other in relays), fallback_parents[node])
                reached |= frontier
        return parents

    def _build_routes(self) -> None:
        """Flatten all routes into arrays indexed by hop, and their witnesses into arrays indexed by observation."""
        self.parents = self._select_parents()
        hops = []
        for origin in self.parents:
            route = [origin]
            while route[-1] in self.parents:
                route.append(self.parents[route[-1]])
            hops += [(origin, depth, previous, relay) for depth, (previous, relay) in enumerate(pairwise(route))]
        self._hop_origins, self._hop_depths, _, self._hop_relays = np.array(hops, np.intp).reshape(-1, 4).T
        self.relays = set(np.flatnonzero(np.bincount(self._hop_relays) >= MIN_ROUTES_PER_RELAY).tolist())
        links_by_hop = [self._get_witness_links(previous, relay) for _, _, previous, relay in hops]
        observed_hops = np.repeat(np.arange(len(hops)), [len(links) for links in links_by_hop]).astype(np.intp)
        witness_links = np.concatenate([np.empty(0, np.intp), *links_by_hop])
        order = np.argsort(self._environment.channel.target[witness_links], kind="stable")
        self._observed_hops = observed_hops[order]
        self._witness_links = witness_links[order]

    def _get_witness_links(self, previous: int, relay: int) -> IndexArray:
        """Return the links from `relay` to `previous`, and to the nodes that also receive `previous`."""
        if (previous, relay) not in self._witness_link_cache:
            channel = self._environment.channel
            links = channel.get_outgoing_links(relay)
            witnesses = {previous, *self._environment.list_neighbours(previous)}
            is_witness = [target in witnesses for target in channel.target[links].tolist()]
            self._witness_link_cache[previous, relay] = links[is_witness]
        return self._witness_link_cache[previous, relay]

    def forward_packets(self, digests: Mapping[int, int], watchers: Sequence[Watcher]) -> list[bool]:
        """Route one packet from each node in `digests`, and notify the watchers of each hop that they observe.

        Returns, for every node, whether its traffic reaches a border router in this round.
        """
        environment = self._environment
        channel = environment.channel
        rng = environment.rng
        behaviours = environment.behaviours
        origins = self._hop_origins
        relays = self._hop_relays
        is_sending = np.zeros(len(watchers), bool)
        is_sending[list(digests)] = True
        is_off = np.array([behaviour.is_off for behaviour in behaviours])
        is_absent = is_off | np.array([behaviour.radio != node for node, behaviour in enumerate(behaviours)])
        drop_fractions = np.array([behaviour.drop_fraction for behaviour in behaviours])

        self._is_first_hop_lost = sample_losses(self._is_first_hop_lost, environment.loss, rng)
        is_dropped = rng.random(len(relays)) < drop_fractions[relays]
        is_last_hop = is_dropped | is_off[relays] | (rng.random(len(relays)) < environment.loss**RELAY_ATTEMPTS)
        max_depths = np.where(self._is_first_hop_lost, -1, DELIVERED_DEPTH)
        np.minimum.at(max_depths, origins[is_last_hop], self._hop_depths[is_last_hop])
        is_accepted = is_sending[origins] & (self._hop_depths <= max_depths[origins]) & ~is_absent[relays]

        links = self._witness_links
        is_received = ~channel.is_lost[links] & (channel.rssi[links] >= channel.sensitivity)
        is_observed = is_accepted[self._observed_hops] & is_received & ~is_absent[channel.target[links]]
        hops = self._observed_hops[is_observed]
        witnesses = channel.target[links[is_observed]]
        is_colluding = np.array([behaviour.is_compromised for behaviour in behaviours])[witnesses]
        is_forwarded = (~is_dropped[hops] | is_colluding) & (rng.random(len(hops)) >= environment.loss)
        names = environment.names
        for witness, relay, origin, was_forwarded in zip(
            witnesses.tolist(), relays[hops].tolist(), origins[hops].tolist(), is_forwarded.tolist(), strict=True
        ):
            watcher = watchers[witness]
            digest = digests[origin]
            watcher.handed(names[relay], names[origin], digest)
            if was_forwarded:
                watcher.passed(names[relay], digest)
        is_delivered: list[bool] = (max_depths == DELIVERED_DEPTH).tolist()
        return is_delivered
