"""Benign events in a building. A loss of trust that one of them causes is a false positive."""

from collections.abc import Collection
from itertools import count
from math import ceil, pi, sin

import numpy as np

from lipgate_sim.model.environment import ROUNDS_PER_DAY, Environment, Script, wait_rounds
from lipgate_sim.model.radio_channel import FloatArray

NODES_PER_EVENT_SET = 50
FIRST_EVENT_ROUND = 30
DOORS_PER_EVENT_SET = 4
DOOR_WIDTH_M = 1.0
DOOR_DURATION_RANGE_ROUNDS = (5, 100)
HEATED_NODE_COUNT = 4
HEATING_RANGE_C = (2, 6)
HEATING_RISE_RANGE_ROUNDS = (1, 30)
HEATING_HOLD_ROUNDS = 40
MAX_HEATING_LAG_ROUNDS = 2
MIN_HEATING_FRACTION = 0.75
REBOOTS_PER_EVENT_SET = 2
REBOOT_DURATION_RANGE_ROUNDS = (1, 20)
ROUNDS_PER_WEEK = 7 * ROUNDS_PER_DAY
OBSTRUCTION_RANGE_DB = (4, 10)
OBSTRUCTION_STD_DB = 1.0  # between the paths of one node
OBSTRUCTION_ROUNDS = 30
NEW_BATTERY_GAIN_DB = 4.0
OUTAGE_ROUNDS = 360
EVENT_RATE_RANGE = (2, 6)  # readings per round
ALARM_DURATION_RANGE_ROUNDS = (15, 60)
BUSY_DURATION_RANGE_ROUNDS = (30, 240)
BUSY_INTERVAL_ROUNDS = 3 * ROUNDS_PER_DAY
CLOCK_ERROR = 0.01
SLEEP_RANGE_ROUNDS = (2, 15)
ALARM_QUANTITY = "smoke"

FREEZER_OFFSET_C = -39
FREEZER_CYCLE_C = 1.5
FREEZER_CYCLE_ROUNDS = 40
DEFROST_C = 8
DEFROST_INTERVAL_ROUNDS = 480
DEFROST_PROFILE_ROUNDS = (0, 15, 45)  # start, peak, end
BOILER_OFFSET_C = 15
BOILER_HEATING_C = 30
BOILER_SWITCH_PROBABILITY = 0.02
BOILER_TIME_CONSTANT_ROUNDS = 10
OUTDOOR_OFFSET_RANGE_C = (-20, 5)
OUTDOOR_AMPLITUDE_C = 6
OUTDOOR_GUST_STD_C = 0.1
OUTDOOR_GUST_TIME_CONSTANT_ROUNDS = 60


def close_door(environment: Environment, centre: FloatArray, round_count: int, attenuation_db: float = 8.0) -> Script:
    """Attenuate the paths through a randomly oriented door for `round_count` rounds."""
    angle = environment.rng.uniform(0, pi)
    half_width = DOOR_WIDTH_M / 2 * np.array([np.cos(angle), np.sin(angle)])
    paths = environment.channel.find_crossing_paths(centre - half_width, centre + half_width)
    environment.channel.mean_rssi[paths] -= attenuation_db
    yield from wait_rounds(round_count)
    environment.channel.mean_rssi[paths] += attenuation_db


def heat_room(
    environment: Environment,
    nodes: list[int],
    degrees: float,
    rise_rounds: int,
    hold_rounds: int,
    lag_rounds: float = 0.0,
) -> Script:
    """Heat `nodes` unevenly, hold, and cool at half the rate. Each node lags the previous one by `lag_rounds`."""
    peaks = degrees * environment.rng.uniform(MIN_HEATING_FRACTION, 1, len(nodes))
    lags = lag_rounds * np.arange(len(nodes))
    breakpoints = np.cumsum([0, rise_rounds, hold_rounds, 2 * rise_rounds])
    previous_offsets = np.zeros(len(nodes))
    for elapsed_rounds in range(1, ceil(breakpoints[-1] + lags[-1]) + 1):
        offsets = peaks * np.interp(elapsed_rounds - lags, breakpoints, [0, 1, 1, 0])
        environment.heating_offsets[nodes] += offsets - previous_offsets
        previous_offsets = offsets
        yield


def reboot_node(environment: Environment, node: int, downtime_rounds: int) -> Script:
    environment.behaviours[node].is_off = True
    yield from wait_rounds(downtime_rounds)
    environment.behaviours[node].is_off = False
    environment.behaviours[node].boot_count += 1


def drain_battery(environment: Environment, node: int) -> Script:
    environment.behaviours[node].is_off = True
    yield


def replace_battery(environment: Environment, node: int, downtime_rounds: int) -> Script:
    yield from reboot_node(environment, node, downtime_rounds)
    environment.behaviours[node].gain_db = NEW_BATTERY_GAIN_DB


def obstruct_node(environment: Environment, node: int, attenuation_db: float, round_count: int | None = None) -> Script:
    """Attenuate all of the node's paths for `round_count` rounds, or permanently."""
    paths = environment.channel.get_outgoing_links(node) >> 1
    attenuations_db = environment.rng.normal(attenuation_db, OBSTRUCTION_STD_DB, len(paths))
    environment.channel.mean_rssi[paths] -= attenuations_db
    if round_count is not None:
        yield from wait_rounds(round_count)
        environment.channel.mean_rssi[paths] += attenuations_db


def stop_gateway(environment: Environment, round_count: int) -> Script:
    environment.is_gateway_down = True
    yield from wait_rounds(round_count)
    environment.is_gateway_down = False


def repeat_event(environment: Environment, node: int, quantity: str, message_rate: float, round_count: int) -> Script:
    """Report `quantity` as 1, at a raised rate, and then once as 0."""
    behaviour = environment.behaviours[node]
    behaviour.event_values = {quantity: 1.0}
    behaviour.message_rate = message_rate
    yield from wait_rounds(round_count)
    behaviour.event_values = {quantity: 0.0}
    behaviour.message_rate = behaviour.clock_rate
    yield
    behaviour.event_values = {}


def sleep_between_readings(environment: Environment, node: int, sleep_rounds: int) -> Script:
    """Boot for each reading, as a microcontroller does after deep sleep."""
    environment.behaviours[node].is_duty_cycled = True
    while True:
        yield
        yield from reboot_node(environment, node, sleep_rounds)


def run_freezer(environment: Environment, node: int) -> Script:
    for elapsed_rounds in count(int(environment.rng.integers(DEFROST_INTERVAL_ROUNDS))):
        defrost = np.interp(elapsed_rounds % DEFROST_INTERVAL_ROUNDS, DEFROST_PROFILE_ROUNDS, (0, DEFROST_C, 0))
        cycle = FREEZER_CYCLE_C * sin(2 * pi * elapsed_rounds / FREEZER_CYCLE_ROUNDS)
        environment.heating_offsets[node] = FREEZER_OFFSET_C + cycle + defrost
        yield


def run_boiler(environment: Environment, node: int) -> Script:
    is_firing = False
    heating = 0.0
    while True:
        is_firing ^= environment.rng.random() < BOILER_SWITCH_PROBABILITY
        heating += (BOILER_HEATING_C * is_firing - heating) / BOILER_TIME_CONSTANT_ROUNDS
        environment.heating_offsets[node] = BOILER_OFFSET_C + heating
        yield


def run_outdoor_climate(environment: Environment, node: int) -> Script:
    rng = environment.rng
    mean_offset = rng.uniform(*OUTDOOR_OFFSET_RANGE_C)
    gust = 0.0
    for elapsed_rounds in count(int(rng.integers(ROUNDS_PER_DAY))):
        gust += rng.normal(0, OUTDOOR_GUST_STD_C) - gust / OUTDOOR_GUST_TIME_CONSTANT_ROUNDS
        daily_cycle = OUTDOOR_AMPLITUDE_C * sin(2 * pi * elapsed_rounds / ROUNDS_PER_DAY)
        environment.heating_offsets[node] = mean_offset + daily_cycle + gust
        yield


class BenignEventPlanner:
    """Schedules one set of events for every NODES_PER_EVENT_SET nodes, among `honest_nodes`.

    A run that is shorter than an event's interval still has that event once, except a gateway outage.
    """

    def __init__(self, environment: Environment, honest_nodes: list[int], round_count: int) -> None:
        self._environment = environment
        self._rng = environment.rng
        self._round_count = round_count
        self._ordinary_nodes: list[int] = self._rng.permutation(honest_nodes).tolist()

    def schedule_events(self, relays: Collection[int]) -> None:
        """None of `relays` is put into deep sleep."""
        set_count = round(len(self._environment.names) / NODES_PER_EVENT_SET)
        for _ in range(set_count):
            self._assign_roles(relays)
        for _ in range(set_count):
            for start_round in range(0, self._round_count, ROUNDS_PER_WEEK):
                self._schedule_weekly_events(start_round)
        for _ in range(set_count if self._ordinary_nodes else 0):
            for start_round in range(0, self._round_count, ROUNDS_PER_DAY):
                self._schedule_daily_events(start_round)
        if self._round_count >= ROUNDS_PER_DAY:
            for start_round in range(0, self._round_count, ROUNDS_PER_WEEK):
                self._schedule_within(stop_gateway(self._environment, OUTAGE_ROUNDS), start_round, ROUNDS_PER_WEEK)

    def _reserve_nodes(self, node_count: int, excluded_nodes: Collection[int] = ()) -> list[int]:
        """Return up to `node_count` nodes, which no other reservation and no daily event will use."""
        nodes = [node for node in self._ordinary_nodes if node not in excluded_nodes][:node_count]
        for node in nodes:
            self._ordinary_nodes.remove(node)
        return nodes

    def _schedule_within(self, script: Script, start_round: int, round_count: int) -> None:
        first_round = max(start_round, FIRST_EVENT_ROUND)
        end_round = max(min(start_round + round_count, self._round_count), first_round + 1)
        self._environment.schedule_script(script, int(self._rng.integers(first_round, end_round)))

    def _draw_rounds(self, round_range: tuple[int, int]) -> int:
        return int(self._rng.integers(*round_range))

    def _create_event_burst(self, node: int, quantity: str, duration_range: tuple[int, int]) -> Script:
        message_rate = self._rng.uniform(*EVENT_RATE_RANGE)
        return repeat_event(self._environment, node, quantity, message_rate, self._draw_rounds(duration_range))

    def _assign_roles(self, relays: Collection[int]) -> None:
        environment = self._environment
        for node in self._reserve_nodes(1, relays):
            sleep_rounds = self._draw_rounds(SLEEP_RANGE_ROUNDS)
            environment.schedule_script(sleep_between_readings(environment, node, sleep_rounds))
        for create_script in (run_freezer, run_boiler, run_outdoor_climate):
            for node in self._reserve_nodes(1):
                environment.schedule_script(create_script(environment, node))
        for node in self._reserve_nodes(1):
            behaviour = environment.behaviours[node]
            behaviour.clock_rate = 1 + CLOCK_ERROR * int(self._rng.choice((-1, 1)))
            behaviour.message_rate = behaviour.clock_rate
        for node in self._reserve_nodes(1):
            environment.behaviours[node].has_climate_sensor = False
            for start_round in range(0, self._round_count, BUSY_INTERVAL_ROUNDS):
                burst = self._create_event_burst(node, "motion", BUSY_DURATION_RANGE_ROUNDS)
                self._schedule_within(burst, start_round, ROUNDS_PER_DAY)

    def _schedule_weekly_events(self, start_round: int) -> None:
        environment = self._environment
        for node in self._reserve_nodes(1):
            obstruction = obstruct_node(environment, node, self._rng.uniform(*OBSTRUCTION_RANGE_DB))
            self._schedule_within(obstruction, start_round, ROUNDS_PER_WEEK)
        # One battery is replaced before it is flat, and one a day later.
        for downtime_rounds in (self._draw_rounds(REBOOT_DURATION_RANGE_ROUNDS), ROUNDS_PER_DAY):
            for node in self._reserve_nodes(1):
                self._schedule_within(replace_battery(environment, node, downtime_rounds), start_round, ROUNDS_PER_WEEK)

    def _schedule_daily_events(self, start_round: int) -> None:
        environment = self._environment
        rng = self._rng
        scripts = [
            close_door(
                environment, rng.uniform(0, environment.floor_size), self._draw_rounds(DOOR_DURATION_RANGE_ROUNDS)
            )
            for _ in range(DOORS_PER_EVENT_SET)
        ]
        heated_nodes = environment.find_nearest_nodes(rng.uniform(0, environment.floor_size), HEATED_NODE_COUNT)
        degrees = rng.uniform(*HEATING_RANGE_C)
        rise_rounds = self._draw_rounds(HEATING_RISE_RANGE_ROUNDS)
        lag_rounds = rng.uniform(0, MAX_HEATING_LAG_ROUNDS)
        scripts.append(heat_room(environment, heated_nodes, degrees, rise_rounds, HEATING_HOLD_ROUNDS, lag_rounds))
        *rebooted_nodes, obstructed_node, alarm_node = rng.choice(
            self._ordinary_nodes, REBOOTS_PER_EVENT_SET + 2
        ).tolist()
        scripts += [
            reboot_node(environment, node, self._draw_rounds(REBOOT_DURATION_RANGE_ROUNDS))
            for node in set(rebooted_nodes)
        ]
        scripts.append(
            obstruct_node(environment, obstructed_node, rng.uniform(*OBSTRUCTION_RANGE_DB), OBSTRUCTION_ROUNDS)
        )
        scripts.append(self._create_event_burst(alarm_node, ALARM_QUANTITY, ALARM_DURATION_RANGE_ROUNDS))
        for script in scripts:
            self._schedule_within(script, start_round, ROUNDS_PER_DAY)
