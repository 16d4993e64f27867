"use strict";

/** Pans and zooms the scene, by pointer and by keyboard. */
class Camera {
  constructor(view, scene) {
    Object.assign(this, { view, scene, x: 0, y: 0, scale: 1 });
    let last = null;
    view.onpointerdown = (event) => {
      last = event;
      this.travelled = 0;
    };
    view.onpointermove = (event) => {
      if (!last || !event.buttons) return;
      const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
      this.travelled += Math.hypot(dx, dy);
      this.pan(dx, dy);
      last = event;
    };
    view.onpointerup = view.onpointerleave = () => (last = null);
    view.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return; // a plain wheel scrolls the page
      event.preventDefault();
      const box = view.getBoundingClientRect();
      this.zoom(Math.exp(-event.deltaY / 300), event.clientX - box.left, event.clientY - box.top);
    }, { passive: false });
    view.onkeydown = (event) => {
      const move = { ArrowLeft: [60, 0], ArrowRight: [-60, 0], ArrowUp: [0, 60], ArrowDown: [0, -60] }[event.key];
      const factor = { "+": 1.25, "=": 1.25, "-": 0.8 }[event.key];
      if ((!move && !factor) || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      if (move) this.pan(...move);
      else this.zoom(factor);
    };
  }

  pan(dx, dy) {
    this.x += dx;
    this.y += dy;
    this.scene.setAttribute("transform", `translate(${this.x} ${this.y}) scale(${this.scale})`);
  }

  zoom(factor, x = this.view.clientWidth / 2, y = this.view.clientHeight / 2) {
    const before = this.scale;
    this.scale = Math.min(4, Math.max(0.02, before * factor));
    this.pan((x - this.x) * (1 - this.scale / before), (y - this.y) * (1 - this.scale / before));
  }

  centre({ x, y }, scale = this.scale) {
    Object.assign(this, { scale, x: this.view.clientWidth / 2, y: this.view.clientHeight / 2 });
    this.pan(-x * scale, -y * scale);
  }

  scaleToFit({ width, height }) {
    return Math.min(1.15, this.view.clientWidth / width, this.view.clientHeight / height);
  }

  /** Pan no further than it takes to see the box, or its top left corner if it is too large. */
  bringIn({ x, y, width, height }) {
    const shift = (middle, size, offset, room) => {
      const start = offset + (middle - size / 2) * this.scale;
      return Math.max(8 - start, Math.min(0, room - 8 - start - size * this.scale));
    };
    this.pan(shift(x, width, this.x, this.view.clientWidth), shift(y, height, this.y, this.view.clientHeight));
  }
}
