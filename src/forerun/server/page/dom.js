// The one way that this page makes elements. A string among the children becomes a text node, never markup.
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children.flat()) made.append(child);
  return made;
}

export function button(label, className) {
  return Object.assign(element("button", className, label), { type: "button" });
}

// Makes a parent's children, from a place on, like the wanted ones. It changes little, so that a selection stays.
export function update(parent, wanted, from = 0) {
  wanted.forEach((node, at) => {
    const old = parent.childNodes[from + at];
    if (!old) parent.append(node);
    else if (!old.cloneNode().isEqualNode(node.cloneNode()) && !(old instanceof Text && node instanceof Text))
      old.replaceWith(node);
    else if (!(old instanceof Text)) update(old, [...node.childNodes]);
    else if (old.data !== node.data) {
      let same = 0;
      while (same < old.length && old.data[same] === node.data[same]) same++;
      old.replaceData(same, old.length - same, node.data.slice(same));
    }
  });
  while (parent.childNodes.length > from + wanted.length) parent.lastChild.remove();
}

// Unlike navigator.clipboard, this works over plain HTTP too. Safari copies only while something is selected.
export function copy(text, control) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  getSelection().selectAllChildren(control.parentNode);
  control.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
  getSelection().removeAllRanges();
  document.removeEventListener("copy", fill);
  control.focus();
  setTimeout(() => (control.textContent = "Copy"), 1500);
}
