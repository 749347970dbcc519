"""The registry of detectors. To add one, write its module and list it here."""

from typing import NamedTuple

from lipgate_gateway.comdet.detectors.base import DetectorContext
from lipgate_gateway.comdet.detectors.false_reports import FalseReportDetector
from lipgate_gateway.comdet.detectors.message_rate import MessageRateDetector
from lipgate_gateway.comdet.detectors.sensor_readings.detector import SensorReadingDetector
from lipgate_gateway.comdet.detectors.witness_consensus import WitnessConsensusDetector


class DetectorRegistry(NamedTuple):
    """The base station calls the detectors in this order."""

    message_rate: MessageRateDetector
    sensor_readings: SensorReadingDetector
    witness_consensus: WitnessConsensusDetector
    false_reports: FalseReportDetector


def create_detectors(context: DetectorContext) -> DetectorRegistry:
    false_reports = FalseReportDetector(context)
    return DetectorRegistry(
        message_rate=MessageRateDetector(context),
        sensor_readings=SensorReadingDetector(context),
        witness_consensus=WitnessConsensusDetector(context, on_no_detection=false_reports.refute_reports),
        false_reports=false_reports,
    )
