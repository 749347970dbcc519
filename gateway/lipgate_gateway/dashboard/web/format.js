// Locale-aware formatting of numbers, times and locations.

const MIN_INTEGER_FORMAT_VALUE = 1000;
const MIN_EXPONENT_FORMAT_VALUE = 1e12;
const ONSET_TIME_PATTERN = /(?<=since )(\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d)([+-]\d\d:\d\d)?/g;
const DURATION_UNITS = [
  { name: "days", seconds: 86400 },
  { name: "h", seconds: 3600 },
  { name: "min", seconds: 60 },
];

const decimalFormat = new Intl.NumberFormat(undefined, { maximumSignificantDigits: 4 });
const integerFormat = new Intl.NumberFormat(undefined, { maximumFractionDigits: 0 });
const timeFormat = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
  timeZoneName: "short",
});

export function formatNumber(value) {
  if (Math.abs(value) >= MIN_EXPONENT_FORMAT_VALUE) return value.toExponential(3);
  if (Math.abs(value) >= MIN_INTEGER_FORMAT_VALUE) return integerFormat.format(value);
  return decimalFormat.format(value);
}

export const formatTime = (unixSeconds) => timeFormat.format(unixSeconds * 1000);

// Converts the times in a verdict's text to the browser's zone. Version 0.1.0 stored them without a UTC offset.
export function formatReason(text) {
  return text.replace(ONSET_TIME_PATTERN, (match, date, time, offset) => {
    const milliseconds = offset ? Date.parse(`${date}T${time}${offset}`) : NaN;
    return Number.isNaN(milliseconds) ? `${match} (the gateway's zone)` : timeFormat.format(milliseconds);
  });
}

export const formatLocation = ({ room, floor }) => [room, floor && `floor ${floor}`].filter(Boolean).join(", ");

// Uses the largest unit of which there are at least two.
export function formatDuration(seconds) {
  const unit = DURATION_UNITS.find((candidate) => seconds >= 2 * candidate.seconds) ?? { name: "s", seconds: 1 };
  return `${Math.floor(seconds / unit.seconds)} ${unit.name}`;
}
