// What every part of a page uses. A user's text only ever enters the page as a text node.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function swatch(colour) {
  return element("i", { className: "swatch", style: `background-color: ${colour}` });
}

function themeColour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

const UNITS = { TiB: 2 ** 40, GiB: 2 ** 30, MiB: 2 ** 20, KiB: 2 ** 10, B: 1 };

// As `format_bytes` in Python.
function formatBytes(count) {
  const [name, size] = Object.entries(UNITS).find(([, size]) => count >= size) ?? ["B", 1];
  return `${size >= UNITS.GiB ? (count / size).toFixed(2) : Number((count / size).toFixed(1))} ${name}`;
}

function formatCount(count) {
  return count.toLocaleString("en-US");
}

// The text of an element that holds gzip in base64.
function unpack(holder) {
  const binary = atob(holder.textContent);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

// MLflow's frame may not use `navigator.clipboard`. If copying is refused too, the text stays selected.
document.addEventListener("click", ({ target }) => {
  if (!target.matches("button.copy")) return;
  getSelection().selectAllChildren(target.previousElementSibling);
  target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});
