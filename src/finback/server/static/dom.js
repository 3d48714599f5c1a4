// Builds elements. A string among the children always becomes a text node, never markup.

export function element(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svgElement(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function mathElement(tag, attributes = {}, ...children) {
  const node = document.createElementNS("http://www.w3.org/1998/Math/MathML", tag);
  return fill(node, attributes, children);
}

export function byId(id) {
  return document.getElementById(id);
}

/** Replaces only the children that differ, so that a selection in the others survives. */
export function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}
