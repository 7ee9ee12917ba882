// Small settings in the browser's storage. If that is blocked or full, they last until the page closes.

class Remembered {
  #area;
  #unsaved = new Map();

  constructor(area) {
    this.#area = area;
  }

  get(name) {
    if (this.#unsaved.has(name)) return this.#unsaved.get(name);
    try {
      return window[this.#area].getItem(`homeserve.${name}`) ?? "";
    } catch {
      return "";
    }
  }

  /** Returns whether it was saved. */
  set(name, text) {
    try {
      if (text) window[this.#area].setItem(`homeserve.${name}`, text);
      else window[this.#area].removeItem(`homeserve.${name}`);
      this.#unsaved.delete(name);
      return true;
    } catch {
      this.#unsaved.set(name, text);
      return false;
    }
  }
}

export const inBrowser = new Remembered("localStorage");
export const inTab = new Remembered("sessionStorage");
