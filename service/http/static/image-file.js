// Takes an image file from the file chooser, a drop or a paste, and reads it.

import {getElement} from "./dom.js";
import {PageError} from "./errors.js";
import {showNotice} from "./tasks.js";

/** The user's file. It is copied into memory, so that every request sends the same bytes even if the file changes. */
export class ImageFile {
  static #instanceCount = 0;
  #file;
  id = ImageFile.#instanceCount++;  // names repeat: every pasted image is "image.png"
  contents = null;

  constructor(file) {
    this.#file = file;
    this.name = file.name;
  }

  /** Sets `contents` to a Blob. Throws a PageError if the file is larger than `maxBytes`, unreadable or empty. */
  async read(maxBytes) {
    if (this.contents) return;
    if (this.#file.size > maxBytes) {
      const [size, limit] = [this.#file.size, maxBytes].map(count => count.toLocaleString("en"));
      throw new PageError(`${this.name} has ${size} bytes, and the server's limit is ${limit}. Choose a smaller file.`);
    }
    const bytes = await this.#file.arrayBuffer().catch(() => {
      const advice = "Check that it is a file that still exists and that you may open, then choose it again.";
      throw new PageError(`The browser can't read ${this.name}. ${advice}`, "retry");
    });
    if (bytes.byteLength === 0) throw new PageError(`${this.name} is empty. Choose another file.`);
    this.contents = new Blob([bytes]);
  }
}

/** Calls `onSelect` with an ImageFile whenever the user selects one. */
export function listenForImageFiles(onSelect) {
  const input = getElement("image-file");

  function selectFirstFile(files) {
    if (files.length === 0) return;
    const notice = `This page takes one file at a time. It uses the first of your ${files.length}: ${files[0].name}.`;
    showNotice(files.length > 1 ? notice : "");
    onSelect(new ImageFile(files[0]));
  }

  function handleDrag(event) {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", event.type === "dragover");
    if (event.type === "drop") selectFirstFile(event.dataTransfer.files);
  }

  getElement("choose-file").addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    selectFirstFile(input.files);
    input.value = "";  // or choosing the same file again would fire no event
  });
  for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, handleDrag);
  document.addEventListener("paste", event => selectFirstFile(event.clipboardData.files));
}
