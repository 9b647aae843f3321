// Makes an element from "tag.class.class". Children that are strings become text nodes: nothing
// that a recording holds is ever parsed as HTML.
function h(spec, attributes = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") element.style.cssText = value;
    else if (value != null) element.setAttribute(name, value);
  }
  fill(element, children);
  return element;
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(3).filter(Boolean));
}

function formatCount(count, noun) {
  const digits = count.toLocaleString("en-US");
  return noun ? `${digits} ${noun}${count === 1 ? "" : "s"}` : digits;
}

// Keeps Jupyter's shortcuts, such as "d d" for deleting the cell, away from an element's keys.
const OWNS_KEYS = { "data-lm-suppress-shortcuts": "true", tabindex: 0 };
