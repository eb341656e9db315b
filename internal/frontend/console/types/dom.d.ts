// The types of web/dom.js that JSDoc cannot express well, and the console's own event.

/** The content of an element. Arrays are flattened, and false, null, undefined and '' are left out. */
export type Child = Node | string | number | boolean | null | undefined | Child[];

type Listeners = {
  [Name in keyof HTMLElementEventMap as `on${Name}`]?: (event: HTMLElementEventMap[Name]) => void;
};

/**
 * The attributes of an element, with its listeners under names such as `onclick` and its inline styles under `style`.
 * An attribute that is true is set with no value, and one that is false, null or undefined is left out.
 */
export type Properties = Listeners & { style?: Partial<CSSStyleDeclaration>; [attribute: string]: unknown };

type TagOf<Selector> = Selector extends `${infer Tag}.${string}` ? Tag : Selector;

/** The type of the element that a selector such as 'button.primary' makes. */
export type ElementOf<Selector> =
  TagOf<Selector> extends keyof HTMLElementTagNameMap ? HTMLElementTagNameMap[TagOf<Selector>] : HTMLElement;

declare global {
  interface WindowEventMap {
    /** Asks main.js to draw the whole console again. The detail is a message for the sign-in page, if there is one. */
    'weir-redraw': CustomEvent<string | null>;
  }
}
