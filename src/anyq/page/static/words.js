// Numbers, sizes and times as people read them.

export const now = () => Date.now() / 1000;

// Made once: `toLocaleString` would make one for every cell of a table.
const NUMBERS = [0, 1, 2, 3].map((digits) => new Intl.NumberFormat("en", { maximumFractionDigits: digits }));
const TIME = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const DAY = { ...TIME, day: "numeric", month: "short" };
const [TODAY, THIS_YEAR, ANY_YEAR] = [TIME, DAY, { ...DAY, year: "numeric" }].map(
  (each) => new Intl.DateTimeFormat(undefined, each),
);

export const number = (value, digits = 0) => (typeof value === "number" ? NUMBERS[digits].format(value) : null);

export const roughly = (value) => number(value, value >= 100 ? 0 : value >= 1 ? 1 : 3);

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);

export const percent = (part, whole) => (whole ? `${roughly((100 * part) / whole)}%` : null);

export function bytes(count) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2(count) / 10)));
  return `${number(count / 1024 ** power, 1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const size = (mib) => (mib ? bytes(mib * 2 ** 20) : null);

export function duration(seconds) {
  let left = Math.max(0, Math.round(seconds));
  const terms = Object.entries({ d: 86400, h: 3600, m: 60, s: 1 }).flatMap(([unit, length]) => {
    const count = Math.floor(left / length);
    left %= length;
    return count ? `${count}${unit}` : [];
  });
  return terms.slice(0, 2).join(" ") || "0s";
}

export const runTime = (thing) => thing?.started_at && duration((thing.ended_at ?? now()) - thing.started_at);

export function moment(at) {
  const date = new Date(at * 1000);
  const today = new Date();
  if (date.getFullYear() !== today.getFullYear()) return ANY_YEAR.format(date);
  return (date.toDateString() === today.toDateString() ? TODAY : THIS_YEAR).format(date);
}

export function relative(at) {
  const gap = duration(Math.abs(at - now()));
  return at > now() ? `in ${gap}` : `${gap} ago`;
}

export function sentence(text) {
  return text.replace(/^\p{Ll}/u, (first) => first.toUpperCase()).replace(/(?<![.?])$/, ".");
}

export function tally(counts) {
  return Object.entries(counts)
    .filter(([, count]) => count)
    .map(([name, count]) => `${number(count)} ${name}`)
    .join(", ");
}

export function listed(names, most = 4) {
  return names.slice(0, most).join(", ") + (names.length > most ? ` and ${number(names.length - most)} more` : "");
}
