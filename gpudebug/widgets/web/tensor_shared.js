// What the magnitude plot and the tensor inspector share.

function formatValue(value) {
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "+inf" : "−inf";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e6)) return value.toExponential(2).replace(".00e", "e");
  let digits = size >= 1e4 ? 6 : 4;
  while (!Number.isInteger(value) && Number.isInteger(Number(value.toPrecision(digits)))) digits++; // 0.99996 is not 1
  return String(Number(value.toPrecision(digits)));
}

function svg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}
