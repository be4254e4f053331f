// Builds and updates the page's elements. Text reaches it only as text nodes, never as markup.

export const $ = (selector) => document.querySelector(selector);

/** Returns a new element with these properties and children. */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Returns a small button that looks like a link. `ariaLabel` tells it from its neighbours. */
export function linkButton(text, ariaLabel, onclick) {
  return element("button", { type: "button", className: "link", ariaLabel, onclick }, text);
}

/** Sets a node's text. Whatever it already has stays, for a screen reader and a selection. */
export function setText(node, text) {
  if (!node || node.textContent === text) return;
  if (text.startsWith(node.textContent)) node.append(text.slice(node.textContent.length));
  else node.textContent = text;
}

/** Gives a `select` these [value, text] options. Replacing the same ones would close its list. */
export function setOptions(select, options, chosen) {
  const present = [...select.options].map(({ value, textContent }) => [value, textContent]);
  if (JSON.stringify(present) !== JSON.stringify(options)) {
    select.replaceChildren(...options.map(([value, text]) => element("option", { value }, text)));
  }
  if (select.value !== chosen) select.value = chosen;
}

/**
 * Makes a container show one element for each record, in order. `create` makes a record's element
 * only once, so that a clip keeps playing, and `update` then brings that element up to date.
 */
export function showList(container, records, create, update = () => {}) {
  const nodes = new Map([...container.children].map((node) => [node.dataset.id, node]));
  const wanted = new Set(records.map(({ id }) => id));
  for (const [id, node] of nodes) {
    if (wanted.has(id)) continue;
    if (node.contains(document.activeElement)) container.closest("section").focus({ preventScroll: true });
    node.querySelectorAll("[src^='blob:']").forEach(({ src }) => URL.revokeObjectURL(src));
    node.remove();
  }
  let next = container.firstElementChild;
  for (const record of records) {
    const node = nodes.get(record.id) ?? create(record);
    node.dataset.id = record.id;
    if (node === next) next = node.nextElementSibling;
    else container.insertBefore(node, next);
    update(node, record);
  }
}

export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

export const shorten = (text, length) => ([...text].length > length ? `${[...text].slice(0, length).join("")}…` : text);

export const mebibytes = (bytes) => `${Number((bytes / 2 ** 20).toPrecision(3))} MiB`;
