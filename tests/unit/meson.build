cmocka = dependency('cmocka')
foreach name : ['algebra', 'formats', 'min_cut', 'verify']
  test(name, executable('test_' + name, 'test_' + name + '.c', dependencies: [compiler, cmocka]))
endforeach
