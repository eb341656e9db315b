import js from '@eslint/js';
import globals from 'globals';

export default [
  js.configs.recommended,
  {
    files: ['web/**/*.js'],
    languageOptions: { globals: globals.browser },
    rules: {
      // With Prettier, these three keep one statement on a line.
      'curly': 'error',
      'no-multi-assign': 'error',
      'one-var': ['error', 'never'],
      // Prettier does not wrap comments. A text to translate must stay one literal, so a line that has
      // nothing else may be longer.
      'max-len': ['error', { code: 120, ignorePattern: "^ *'[^']*'[,:]$" }],
    },
  },
];
