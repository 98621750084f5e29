// The images that wait to go with the next question, as data: URLs.

import { button, byId, element } from "./dom.js";

const picker = byId("image-files");
const tray = byId("attached");
let reading = Promise.resolve(); // one file after another, so that they keep their order

export const thumbnail = (src) => element("img", { src, alt: "Attached image", className: "thumbnail" });

export function offerImages(offered) {
  byId("attach").hidden = !offered;
}

export function takeImages() {
  const images = [...tray.querySelectorAll("img")].map((image) => image.src);
  tray.replaceChildren();
  return images;
}

const asUrl = (file) => new Promise((resolve) => {
  const reader = Object.assign(new FileReader(), { onloadend: () => resolve(reader.result) });
  reader.readAsDataURL(file);
});

function attach(files) {
  for (const file of files) {
    reading = reading.then(async () => {
      const url = await asUrl(file);
      const node = button(url ? thumbnail(url) : `${file.name} cannot be read`, () => node.remove());
      node.title = node.ariaLabel = `Remove ${file.name}`;
      tray.append(node);
    });
  }
}

byId("attach").addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  attach([...picker.files]);
  picker.value = "";
});
// Office programs copy a picture of the text along with it.
byId("prompt").addEventListener("paste", ({ clipboardData: { files, types } }) => {
  if (byId("attach").hidden || types.includes("text/rtf")) return;
  attach([...files].filter((file) => file.type.startsWith("image/")));
});
