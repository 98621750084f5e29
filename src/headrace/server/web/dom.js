// Building elements from text.

export const byId = (id) => document.getElementById(id);

// Strings become text nodes, so they are never parsed as HTML.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const button = (label, onclick) => element("button", { type: "button", onclick }, label);

export function copyButton(label, text) {
  const node = button("Copy", () => {
    // `navigator.clipboard` is missing over plain HTTP from another machine; this works there too.
    const field = document.body.appendChild(element("textarea", { value: text(), className: "offscreen" }));
    field.select();
    node.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    field.remove();
    node.focus({ preventScroll: true });
    setTimeout(() => (node.textContent = "Copy"), 1500);
  });
  node.ariaLabel = label;
  return node;
}

export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}
