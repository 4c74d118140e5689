// Colours in the light and the dark theme. page.css sets --dark to 0 or 1; paper is always light.

const INK = "#1c2330";
const DARKEST_IN_THE_DARK = 100; // brightness, of 255; a darker colour would sink into the dark ground

const channels = (colour) => [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
const themeValue = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function brightness(colour) {
  const [red, green, blue] = channels(colour);
  return 0.299 * red + 0.587 * green + 0.114 * blue;
}

const textOn = (colour) => (brightness(colour) < 135 ? "#ffffff" : INK);

function mixed(from, to, share) {
  const parts = channels(from).map((channel, at) => Math.round(channel + (channels(to)[at] - channel) * share));
  return `#${parts.map((channel) => channel.toString(16).padStart(2, "0")).join("")}`;
}

/** How far towards white a chart's colour goes in the dark theme. */
const lift = (colour) => Math.max(DARKEST_IN_THE_DARK - brightness(colour), 0) / (255 - brightness(colour) || 1);

/** A chart's colour for CSS, which follows the theme by itself. */
function themed(colour) {
  if (colour.toLowerCase() === INK) return "var(--ink)";
  return lift(colour) ? `color-mix(in srgb, ${colour}, #fff calc(var(--dark) * ${(100 * lift(colour)).toFixed(0)}%))` : colour;
}

/** The same for a canvas, which must be drawn again when the theme changes. */
const onCanvas = (colour, isDark) => (isDark ? mixed(colour, "#ffffff", lift(colour)) : colour);

/** A pale colour behind ordinary text, which turns dim in the dark theme. */
const ground = (colour) => `color-mix(in srgb, ${colour}, var(--paper) calc(var(--dark) * 78%))`;
