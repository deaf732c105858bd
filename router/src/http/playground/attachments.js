// The images that go with the next message: chosen, pasted or dropped.

export function thumbnail({ name, url }) {
  return Object.assign(new Image(), { src: url, alt: name, className: "thumbnail" });
}

/** The file's own bytes, so that the model sees what a script would send. */
function read(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, url: reader.result });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read: ${reader.error.message}`));
    reader.readAsDataURL(file);
  });
}

export class Attachments {
  #images = [];
  #list = document.getElementById("attached");
  #button = document.getElementById("attach");

  /** `complain` takes a message, or an empty one when all is well again. */
  constructor(composer, complain) {
    const chooser = document.getElementById("files");
    const add = async (files) => {
      try {
        const images = await Promise.all(files.map(read));
        this.images = [...this.#images, ...images];
        complain("");
      } catch (error) {
        complain(error.message);
      }
    };
    const receive = (event, { files }) => {
      if (this.#button.hidden || files.length === 0) return;
      event.preventDefault();
      add([...files]);
    };
    this.#button.onclick = () => chooser.click();
    chooser.onchange = () => {
      add([...chooser.files]);
      // Or choosing the same file again would be no change.
      chooser.value = "";
    };
    composer.onpaste = (event) => {
      // Office programs copy a picture of the text along with it.
      if (!event.clipboardData.types.includes("text/rtf")) receive(event, event.clipboardData);
    };
    composer.ondrop = (event) => receive(event, event.dataTransfer);
    composer.ondragover = (event) => {
      if (!this.#button.hidden && event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
  }

  set areTaken(takesImages) {
    this.#button.hidden = !takesImages;
  }

  get images() {
    return this.#images;
  }

  set images(images) {
    this.#images = images;
    this.#list.hidden = images.length === 0;
    this.#list.replaceChildren(...images.map((image) => this.#remover(image)));
  }

  #remover(image) {
    const label = `Remove ${image.name}`;
    const button = Object.assign(document.createElement("button"), { type: "button", title: label, ariaLabel: label });
    button.append(thumbnail(image), "×");
    button.onclick = () => {
      this.images = this.#images.filter((other) => other !== image);
      this.#button.focus();
    };
    return button;
  }
}
